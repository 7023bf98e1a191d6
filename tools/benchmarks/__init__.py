"""The measurements behind `armlet bench`."""
