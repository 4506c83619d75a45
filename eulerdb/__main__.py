from eulerdb.cli import main

main()
