"""The shipped weights, and the runs recorded on them."""

import pytest
import safetensors.torch
import torch

import dawa_core as dawa
from dawa_core.bench.published import TABLE_1, published_beside
from dawa_core.bench.recorded import COLLECTIONS, measured, recorded_folders, recorded_scores
from dawa_core.models.bundled import BUNDLED, DEFAULT, LARGE, bundled_path
from dawa_core.models.storage import read_card
from dawa_core.support.hashes import weight_hash

SMALL = [name for name in BUNDLED if name != LARGE]
TABLE = [name for name in SMALL if "+ducat" in name or name.endswith("/pgd-at")]


@pytest.mark.parametrize("name", BUNDLED)
def test_each_defense_is_what_its_name_and_card_say(name):
    defense, card = dawa.load_defense(name), read_card(bundled_path(name))
    data, _, method = name.removesuffix("-large").partition("/")
    assert (card.method, f"cifar{defense.num_classes}") == (method, data)
    assert defense.has_dummies == method.endswith("+ducat")
    assert defense.layout.rejects == [10] * method.endswith("+reject")
    assert card.weight_hash == weight_hash(defense.module)
    assert f"--method {method} " in (card.commands or [card.notes["Made by"]])[-1]
    assert measured(name).images == 1000


def test_the_weights_stay_small():
    sizes = [bundled_path(name).stat().st_size for name in SMALL]
    assert max(sizes) <= 6e6
    assert sum(sizes) <= 50e6
    assert bundled_path(LARGE).stat().st_size <= 30e6


def test_the_large_defenses_float16_weights_load_exactly_into_float32():
    stored = safetensors.torch.load_file(bundled_path(LARGE))
    module = dawa.load_defense(LARGE, device="cpu").module
    assert stored["0.weight"].dtype == torch.float16
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    for name, loaded in module.state_dict().items():
        assert torch.equal(loaded.double(), stored[name].double())


def test_the_large_defense_leads_the_table_and_takes_the_published_row():
    assert (BUNDLED[0], recorded_scores()[0].cell.defense) == (DEFAULT, LARGE)
    paper = TABLE_1[DEFAULT]
    assert [published_beside(name, BUNDLED) for name in (LARGE, DEFAULT)] == [paper, {}]
    assert published_beside(DEFAULT, SMALL) == paper


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_recorded_runs_are_whole_and_belong_to_the_bundled_weights(collection):
    folders = recorded_folders(collection)
    assert folders
    for folder in folders:
        assert folder.is_complete
        for planned in folder.plan().defenses:
            assert planned.weight_hash == read_card(bundled_path(planned.name)).weight_hash


@pytest.mark.parametrize("name", TABLE)
def test_the_recorded_table_is_full_and_on_one_set_of_images(name):
    attacks = ["pgd", "cw", "mifpe", "dawa", "dawa-mt", "autoattack", "autoattack-folded", "audit"]
    assert [attack for attack in attacks if not measured(name).score(attack)] == []
    assert len({(*s.planned.images,) for s in recorded_scores() if s.cell.defense == name}) == 1


def test_a_conventional_attack_on_the_reject_defense_ends_in_rejection():
    line = measured("cifar10/pgd-at+reject")
    assert line.score("pgd").in_sink > 0.5 > line.score("dawa").robust.value
    assert 0 < line.clean_rejection_rate < 0.05


def test_the_first_defenses_gallery_has_both_lessons(flagship, gallery):
    blind, aware = (dawa.run_attack(flagship, *gallery, attack) for attack in ("pgd", "dawa"))
    assert aware.robust.any()
    assert ((blind.verdict.state == dawa.State.SINK) & aware.verdict.broken & blind.robust).any()


def test_the_luck_of_the_draws_is_no_finding_on_the_self_ensemble():
    audit = measured("cifar100/self-ensemble").score("audit")
    assert [finding.code for finding in audit.findings] == ["randomized"]
