"""What the families that hold a conversation share."""
