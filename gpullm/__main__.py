from gpullm.cli import main

main()
