"""How weights are stored, whatever the back end."""
