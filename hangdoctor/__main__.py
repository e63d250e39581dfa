from hangdoctor.cli import main

main()
