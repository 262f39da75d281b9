"""The unprivileged half of a sandbox: the template, and the child that it forks for each call."""
