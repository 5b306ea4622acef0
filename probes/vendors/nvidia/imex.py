"""NVIDIA's names for IMEX channels.

The driver registers a major for them, whose minors are the channels. It makes no node, except that of
channel 0 with NVreg_CreateImexChannel0=1.
"""

MAJOR = "nvidia-caps-imex-channels"
PATH = "/dev/nvidia-caps-imex-channels/channel{minor}"
COUNT_PARAMETER = "NVreg_ImexChannelCount"
RUNTIME_VARIABLE = "NVIDIA_IMEX_CHANNELS"
