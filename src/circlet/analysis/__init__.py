"""Questions about a graph: its layers, its fixed transforms, its class axes and its logits."""
