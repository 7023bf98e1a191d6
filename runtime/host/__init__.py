"""What armlet needs of the machine: memory, files, the compile cache's folder and forks."""
