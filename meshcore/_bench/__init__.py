"""What `meshcore bench` runs: cases, their timing, the processes, and the plot."""
