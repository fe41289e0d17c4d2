"""The gateway: all text lives here. Internal, apart from what `octavo` exports."""
