name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  jazzy:
    runs-on: ubuntu-24.04
    container: ros:jazzy-ros-base
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Install the ROS dependencies
        run: |
          apt-get update
          rosdep update --rosdistro jazzy
          rosdep install -y --from-paths . --ignore-src --rosdistro jazzy
      - name: Lint and test
        run: scripts/test

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t xfeat_ros .
      - run: >
          docker run --rm --user "$(id -u):$(id -g)" -e ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST -e ROS_DOMAIN_ID=42
          xfeat_ros xfeat-ros doctor
