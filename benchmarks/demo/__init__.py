"""The work of `diffdet demo`: an animation of the sampling steps, and AP by steps on simulated scenes."""
