"""Face detection, alignment and enrollment in `identify`, with colored squares as faces."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import costheta as ct
from costheta.encoders.faces.encoder import MODEL_REPOSITORIES, load_face_model
from costheta.encoders.faces.pipeline import ARCFACE_LANDMARKS, align_face
from tests.support.command_runner import create_command_runner, parse_result_table
from tests.support.image_samples import draw_scene

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
BOX_COLUMNS = ["left", "top", "right", "bottom"]
DETECTOR_FILE_NAME, EMBEDDER_FILE_NAME = MODEL_REPOSITORIES


def draw_faces(*faces, size=(300, 200)):
    """Return a black image with a square for each (color, left, top, side length) in `faces`."""
    image = Image.new("RGB", size)
    for color, left, top, side_length in faces:
        image.paste(COLORS[color], (left, top, left + side_length, top + side_length))
    return image


def detect_squares(image):
    """Yield each square's box and landmarks. Like a real detector, miss those at the border."""
    components, _ = ndimage.label(np.ptp(image, axis=2) > 99)
    for rows, columns in ndimage.find_objects(components):
        if rows.start > 0:
            scale = (rows.stop - rows.start) / 112
            landmarks = np.multiply(ARCFACE_LANDMARKS, scale) + np.array(
                [columns.start, rows.start]
            )
            yield (columns.start, rows.start, columns.stop, rows.stop), landmarks


def embed_center_pixels(faces):
    return [face.getpixel((56, 56)) for face in faces]


SQUARE_MODEL = ct.FaceModel(detect_squares, embed_center_pixels)


def test_identify_returns_row_for_each_face_or_faceless_probe():
    gallery = [draw_faces(("red", 9, 9, 90)), draw_faces(("green", 0, 0, 80), size=(80, 80))]
    group_image = draw_faces(("blue", 10, 10, 30), ("green", 60, 50, 100), ("red", 200, 20, 50))
    probes = [draw_faces(), group_image, "missing.jpg", None, gallery[1]]
    options = {"labels": ["red", "green"], "model": SQUARE_MODEL}
    table = ct.identify(gallery, probes, **options).table
    assert table.select("probe", "status", "label", *BOX_COLUMNS).rows() == [
        (0, "no face", None, None, None, None, None),
        (1, "known", "green", 60, 50, 160, 150),
        (1, "known", "red", 200, 20, 250, 70),
        (1, "unknown", None, 10, 10, 40, 40),
        (2, "unreadable", None, None, None, None, None),
        (3, "blank", None, None, None, None, None),
        (4, "known", "green", 0, 0, 80, 80),
    ]
    assert ct.identify(gallery, [draw_faces()], **options).table["status"].to_list() == ["no face"]


def test_identify_enrolls_only_dominant_face_of_gallery_image(caplog):
    gallery = [
        draw_faces(),
        draw_faces(("blue", 9, 9, 60), ("green", 100, 9, 50)),
        draw_faces(("red", 9, 9, 100), ("blue", 200, 9, 20)),
        draw_faces(("green", 9, 9, 50)),
    ]
    labels = ["violet", "green", "red", "green"]
    probes = [draw_faces((color, 9, 9, 50)) for color in COLORS]
    table = ct.identify(gallery, probes, labels=labels, model=SQUARE_MODEL).table
    assert table.select("label", "gallery_row").rows()[:2] == [("red", 2), ("green", 3)]
    assert table["status"][2] == "unknown"
    for pattern in (r"row 0\b.*no face", r"row 1\b.*2 faces", "violet"):
        assert re.search(pattern, caplog.text)


def test_identify_rejects_gallery_without_faces():
    probe = draw_faces(("red", 9, 9, 50))
    with pytest.raises(ValueError, match=r"No row.*gallery"):
        ct.identify([draw_faces()] * 2, probe, labels=["a", "b"], model=SQUARE_MODEL)


def test_identify_rejects_detector_with_wrong_landmark_count():
    model = ct.FaceModel(lambda image: [((0, 0, 9, 9), [(1, 1), (5, 5)])], embed_center_pixels)
    with pytest.raises(ValueError, match=r"\b5 \(x, y\)"):
        ct.identify([draw_faces()] * 2, draw_faces(), labels=[1, 2], model=model)


def test_identify_names_extra_when_opencv_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ImportError, match=r"costheta\[faces\]"):
        ct.identify([draw_faces()] * 2, draw_faces(), labels=[1, 2], faces=True)


@pytest.mark.parametrize(("degrees", "scale"), [(0, 1), (25, 0.9), (-100, 4.5)])
def test_align_face_inverts_similarity_transform(degrees, scale):
    centered_points = np.dot(ARCFACE_LANDMARKS, [1, 1j]) - (56 + 72j)
    points = centered_points * scale * np.exp(1j * np.radians(degrees)) + (300 + 280j)
    image = Image.new("L", (600, 600))
    for point in points.round():
        ImageDraw.Draw(image).circle((point.real, point.imag), round(4 * scale), 255)
    landmarks = np.column_stack([points.real, points.imag])
    aligned = np.asarray(align_face(image, landmarks, ARCFACE_LANDMARKS, 112))
    components, _ = ndimage.label(aligned > 60)
    centroids = [(x, y) for y, x in ndimage.center_of_mass(aligned, components, range(1, 6))]
    assert sorted(centroids) == pytest.approx(np.array(sorted(ARCFACE_LANDMARKS)), abs=0.7)


def make_tensor_info(onnx, name, shape):
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def build_detector_graph(onnx):
    """Return a graph with YuNet's interface: a 64-pixel face around each bright 32-pixel cell."""
    make_node = onnx.helper.make_node
    initializers, nodes, outputs = [], [], []

    def add_initializer(values, dtype=np.float32):
        name = f"constant{len(initializers)}"
        initializers.append(onnx.numpy_helper.from_array(np.array(values, dtype), name))
        return name

    biases = {
        "cls": [0],
        "obj": [1],
        "bbox": [0.5, 0.5, np.log(2), np.log(2)],
        "kps": (np.divide(ARCFACE_LANDMARKS, 56) - 0.5).ravel(),
    }
    for head, bias in biases.items():
        for stride in (8, 16, 32):
            name = f"{head}_{stride}"
            shape = [1, (640 // stride) ** 2, len(bias)]
            weight = 1 / 255 / stride**2 if name == "cls_32" else 0
            kernel = np.full((len(bias), 3, stride, stride), weight)
            inputs = ["input", add_initializer(kernel), add_initializer(bias)]
            window = [stride, stride]
            nodes += [
                make_node("Conv", inputs, [f"{name}_nchw"], kernel_shape=window, strides=window),
                make_node("Transpose", [f"{name}_nchw"], [f"{name}_nhwc"], perm=[0, 2, 3, 1]),
                make_node("Reshape", [f"{name}_nhwc", add_initializer(shape, np.int64)], [name]),
            ]
            outputs.append(make_tensor_info(onnx, name, shape))
    graph_input = make_tensor_info(onnx, "input", [1, 3, 640, 640])
    return onnx.helper.make_graph(nodes, "detector", [graph_input], outputs, initializers)


def build_embedder_graph(onnx):
    """Return a graph with SFace's interface, whose embedding is the mean of each channel."""
    nodes = [
        onnx.helper.make_node("GlobalAveragePool", ["data"], ["mean"]),
        onnx.helper.make_node("Flatten", ["mean"], ["fc1"]),
    ]
    graph_input = make_tensor_info(onnx, "data", [1, 3, 112, 112])
    graph_output = make_tensor_info(onnx, "fc1", [1, 3])
    return onnx.helper.make_graph(nodes, "embedder", [graph_input], [graph_output])


@pytest.fixture
def model_directory(tmp_path):
    """Return a directory with a minimal detector and embedder that OpenCV can run."""
    pytest.importorskip("cv2")
    onnx = pytest.importorskip("onnx")
    graphs = {
        DETECTOR_FILE_NAME: build_detector_graph(onnx),
        EMBEDDER_FILE_NAME: build_embedder_graph(onnx),
    }
    opsets = [onnx.helper.make_opsetid("", 11)]
    for file_name, graph in graphs.items():
        model = onnx.helper.make_model(graph, ir_version=7, opset_imports=opsets)
        onnx.save(model, tmp_path / file_name)
    return tmp_path


def test_identify_command_runs_opencv_networks_from_directory(model_directory, monkeypatch, capsys):
    monkeypatch.chdir(model_directory)
    Path("staff").mkdir()
    for color in ("red", "green"):
        draw_faces((color, 64, 64, 32), size=(640, 480)).save(f"staff/{color}.png")
    draw_faces(("green", 128, 640, 64), ("blue", 512, 128, 64), size=(960, 1280)).save("party.png")
    run_command = create_command_runner(monkeypatch, capsys)
    result = run_command("identify", "staff", "party.png", "--faces", "--model", ".")
    assert parse_result_table(result).sort("status")["status", "label", *BOX_COLUMNS].rows() == [
        ("known", "green", "96", "608", "224", "736"),
        ("unknown", None, "480", "96", "608", "224"),
    ]


def test_face_model_preprocessing_equals_opencv(model_directory):
    import cv2

    image = draw_scene(0)
    rotation = np.array([[0.96, 0.28], [-0.28, 0.96]])
    landmarks = np.multiply(ARCFACE_LANDMARKS, 1.5) @ rotation + (99, 9)
    recognizer = cv2.FaceRecognizerSF.create(str(model_directory / EMBEDDER_FILE_NAME), "")
    detection = np.float32([[0, 0, 0, 0, *landmarks.ravel(), 1]])
    expected_bgr = recognizer.alignCrop(cv2.cvtColor(np.array(image), cv2.COLOR_RGB2BGR), detection)

    aligned = align_face(image, landmarks, ARCFACE_LANDMARKS, 112)
    assert np.abs(np.float32(aligned) - expected_bgr[..., ::-1]).mean() < 1
    embedding = load_face_model(model_directory).embed([aligned])
    assert embedding == pytest.approx(recognizer.feature(expected_bgr), abs=1)


def test_load_face_model_reads_non_ascii_directory(model_directory, tmp_path_factory):
    directory = shutil.copytree(model_directory, tmp_path_factory.mktemp("models") / "Zoë 東京")
    face = Image.new("RGB", (112, 112), (10, 20, 30))
    expected = load_face_model(model_directory).embed([face])
    np.testing.assert_array_equal(load_face_model(directory).embed([face]), expected)


def test_load_face_model_rejects_corrupt_network(model_directory):
    (model_directory / EMBEDDER_FILE_NAME).write_bytes(b"truncated download")
    with pytest.raises(ValueError, match=r"[Dd]ownload"):
        load_face_model(model_directory)
    assert ct.cosine([5e-324, 0], [1, 0]) == 1  # subnormal floats are not flushed to zero


def test_load_face_model_names_repository_of_missing_network(model_directory):
    (model_directory / DETECTOR_FILE_NAME).unlink()
    with pytest.raises(ValueError, match="opencv/face_detection_yunet"):
        load_face_model(model_directory)
