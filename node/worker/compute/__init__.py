"""Turns weights and rows into losses and gradients.

Start at `engine`. It holds a `lora_model`, gets a `backend` from `backend_selector`, runs it
through `micro_batching`, and ends a step with `clipping`.
"""
