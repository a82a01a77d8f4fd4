# docker build -t xfeat_ros .
# docker run --rm -it --network host --ipc host --user "$(id -u):$(id -g)" -v xfeat_cache:/cache xfeat_ros
# The user must be the camera's: Fast DDS's shared memory carries nothing from one user's process to root's.
FROM ros:jazzy-ros-base
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /ws

COPY package.xml src/xfeat_ros/
RUN apt-get update \
    && rosdep update --rosdistro "$ROS_DISTRO" \
    && rosdep install -y --from-paths src --ignore-src \
    && rm -rf /var/lib/apt/lists/*

COPY requirements src/xfeat_ros/requirements
RUN python3 -m venv --system-site-packages .venv \
    && .venv/bin/pip install --no-cache-dir -r src/xfeat_ros/requirements/library.txt 'numpy<2'

COPY . src/xfeat_ros
RUN source "/opt/ros/$ROS_DISTRO/setup.bash" && source .venv/bin/activate && python -m colcon build --paths src/xfeat_ros

# Any user can write here.
RUN install -d -m 1777 /cache
ENV XFEAT_CACHE_DIR=/cache ROS_HOME=/tmp/ros
ENTRYPOINT ["/bin/bash", "-c", "source /ws/install/setup.bash && exec \"$@\"", "--"]
CMD ["ros2", "launch", "xfeat_ros", "tracker.launch.py"]
