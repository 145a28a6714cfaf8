from slotgraph.cli import main

main()
