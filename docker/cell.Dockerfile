# A cell. PLATFORM is cpu, or on a Jetson jetpack6 or jetpack7. From the repository's root:
#   docker build -f docker/cell.Dockerfile --build-arg PLATFORM=jetpack6 -t cefhri-cell .
ARG PLATFORM=cpu

FROM ubuntu:24.04 AS cpu
ENV DISTRO=jazzy EXTRA=cell

FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0 AS jetpack6
ENV DISTRO=humble EXTRA=cell-gpu

# CUDA and cuDNN come from pip, and the driver from the host. PyPI's ONNX Runtime for Arm cannot use TensorRT.
FROM ubuntu:24.04 AS jetpack7
ENV DISTRO=jazzy EXTRA=cell-gpu
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all

FROM ${PLATFORM}
ARG PLATFORM
SHELL ["/bin/bash", "-c"]
RUN --mount=target=/src \
    source /etc/os-release \
    && /src/docker/apt-install.sh https://raw.githubusercontent.com/ros/rosdistro/master/ros.asc \
    "http://packages.ros.org/ros2/ubuntu $VERSION_CODENAME" \
    "ros-$DISTRO-ros-base" "ros-$DISTRO-vision-msgs" \
    g++ libopenblas0 make python3-dev python3-pip python3-venv
RUN --mount=target=/src,rw \
    source "/opt/ros/$DISTRO/setup.bash" \
    && python3 -m pip download --no-cache-dir --no-deps --dest /src/wheels --requirement "/src/scripts/wheels-$PLATFORM.txt" \
    && /src/scripts/install-cell.sh /opt/cefhri "$EXTRA" --no-cache-dir /src/wheels/*.whl \
    && /src/docker/add-user.sh

# On a Jetson, CUDA also needs the host's group `render`, whose id varies. Give it to `docker run --group-add`.
USER cefhri
WORKDIR /var/lib/cefhri
VOLUME /var/lib/cefhri
ENV CEFHRI_CONFIG=/etc/cefhri/plant.yaml
EXPOSE 18850
# ros2 launch stops its nodes on SIGINT only.
STOPSIGNAL SIGINT
HEALTHCHECK --start-period=1m CMD /opt/cefhri/venv/bin/cefhri status --cell "$CEFHRI_CELL"
ENTRYPOINT ["/opt/cefhri/run-cell"]
