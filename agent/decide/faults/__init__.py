"""How faults arise and end, how grave each is, and what fixes it. `agent.decide.health` applies them."""
