# yaml-language-server: $schema=schema.json
# One NPU. Whichever is chosen, the script knows it as npu:0.
devices: [2]                 # without the brackets, 2 would mean two devices
