"""Every rule on whose code runs, and the reason that the user is given. None logs or counts.

From the whole plugin down to one step: `versions`, `model`, `engine`, `attention`, `steps`.
"""
