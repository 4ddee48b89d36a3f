/* A V4L2 camera for LD_PRELOAD, in place of any file that is named fake-video.
 *
 * It offers the format in FAKE_V4L2_FORMAT at any size, and prints the frame rate that is requested. It delivers
 * FRAME_COUNT frames, of which one is corrupted, and then hangs as a driver does: it blocks, unless the file was
 * opened with O_NONBLOCK.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BUFFER_COUNT = 4, FRAME_COUNT = 40, CORRUPTED_INDEX = 20, FRAME_PERIOD_US = 20000 };
static unsigned frame_bytes, frame_index;

static int is_fake_device(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/fake-video");
}

static int fail_with(int error_number) {
    errno = error_number;
    return -1;
}

static int dequeue_buffer(int descriptor, struct v4l2_buffer *buffer) {
    while (frame_index == FRAME_COUNT) {
        if (fcntl(descriptor, F_GETFL) & O_NONBLOCK) return fail_with(EAGAIN);
        pause();
    }
    usleep(FRAME_PERIOD_US);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
    buffer->flags = frame_index == CORRUPTED_INDEX ? V4L2_BUF_FLAG_ERROR : 0;
    buffer->index = frame_index++ % BUFFER_COUNT;
    buffer->bytesused = frame_bytes;
    return 0;
}

int ioctl(int descriptor, unsigned long request, void *argument) {
    if (!is_fake_device(descriptor)) return syscall(SYS_ioctl, descriptor, request, argument);
    struct v4l2_pix_format *format = &((struct v4l2_format *)argument)->fmt.pix;
    struct v4l2_captureparm *parameters = &((struct v4l2_streamparm *)argument)->parm.capture;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)argument)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_FMT:
        format->width = format->height = 16;
        return 0;
    case VIDIOC_S_FMT:
        memcpy(&format->pixelformat, getenv("FAKE_V4L2_FORMAT"), 4);
        frame_bytes = 2 * format->width * format->height;
        return 0;
    case VIDIOC_G_PARM:
        *parameters = (struct v4l2_captureparm){.capability = V4L2_CAP_TIMEPERFRAME, .timeperframe = {1, 30}};
        return 0;
    case VIDIOC_S_PARM:
        fprintf(stderr, "rate %u\n", parameters->timeperframe.denominator / parameters->timeperframe.numerator);
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)argument)->count = BUFFER_COUNT;
        frame_index = 0;
        return ftruncate(descriptor, frame_bytes);
    case VIDIOC_QUERYBUF:
        ((struct v4l2_buffer *)argument)->length = frame_bytes;
        return 0;
    case VIDIOC_DQBUF:
        return dequeue_buffer(descriptor, argument);
    default:
        return 0;
    }
}
