"""What agents publish on their Nodes, and the fleet views built from that. No I/O, and needs no Linux."""
