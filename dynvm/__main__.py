from dynvm.cli import main

main()
