from toolcell.cli import main

main()
