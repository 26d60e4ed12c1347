from aw_serve.cli import main

main()
