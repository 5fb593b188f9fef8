"""What the compiler does to loops before it lowers them."""
