"""What the lowerings of every device share."""
