"""Injecting seeded faults into a plant of real processes, and auditing what the plant did under them.

`runner.run_fault_injection` is the entry point. All traffic is on loopback.
"""
