"""Small reference networks for handwritten digits, and the scripts that train them."""
