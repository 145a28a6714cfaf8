module slotgraph

go 1.19
