"""Starting, joining and stopping a node."""
