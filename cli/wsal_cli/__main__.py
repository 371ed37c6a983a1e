from wsal_cli.main import main

main()
