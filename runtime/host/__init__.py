"""What armlet needs of the machine: CPUs, memory, files, the compile cache's folder, forks and stopping calls."""
