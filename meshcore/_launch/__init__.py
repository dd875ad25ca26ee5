"""Reading a rank's place in the job from its launcher's environment."""
