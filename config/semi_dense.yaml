# For bare walls and floors, blur and low light. Pass it as params_file; tracker.yaml explains every parameter.
/**:
  ros__parameters:
    mode: semi_dense
    max_cells: 4096
    two_scales: false
