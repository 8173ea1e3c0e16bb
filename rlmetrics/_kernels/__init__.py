"""Private tensor maths behind the families and `functional`. Nothing here waits for a device."""
