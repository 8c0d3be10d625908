"""Starting, joining, inspecting and ending the workers, on one machine or several."""
