"""An IMU and wheel odometry: their samples, preintegration, and the filter that fuses them with visual poses."""
