# Publishes `dawa export` to GitHub Pages. In the repository's settings, under Pages, choose
# "GitHub Actions" as the source.
name: Publish the lesson

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  export:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      # The CPU build of torch, which is a small fraction of the default one's size.
      - run: pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: pip install .
      - run: dawa export --out site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    needs: export
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
