"""Host policy: from a problem and the caps of a device to a plan. Nothing here touches a tensor or a GPU."""
