"""From Python to a graph, the guards that keep it valid, and the effects to replay."""
