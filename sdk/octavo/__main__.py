from octavo._cli import main

main()
