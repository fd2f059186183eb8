"""Moving messages and tensors between the processes of one deployment."""
