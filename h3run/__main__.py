from h3run.cli import main

main()
