"""At lowering for a CPU: finding the regions of a program that are worth compiling natively."""
