"""How faults begin and end, their severities and their remedies. `agent.decide.health` applies this."""
