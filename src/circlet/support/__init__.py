"""What every other package needs: errors, argument checks, atomic files, limits and text."""
