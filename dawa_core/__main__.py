from dawa_core.cli import main

main()
