"""A vLLM platform whose forward pass is a modelled delay. Server, scheduler, KV manager and telemetry stay vLLM's."""


def register():
    return "standin.device.Device"
