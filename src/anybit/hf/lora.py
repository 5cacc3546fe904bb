from anybit.integrations.peft.lora import Linear

__all__ = ["Linear"]
