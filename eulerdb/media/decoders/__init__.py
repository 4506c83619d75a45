"""What each file format needs beyond its Pillow reader."""
