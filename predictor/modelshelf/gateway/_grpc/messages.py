"""The protocol's messages, by their fields' numbers and types.

They are built in a pool of their own, since Triton's and KServe's packages register the same names,
and generated code would tie us to one release of protobuf.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from modelshelf_sidecar.contract.errors import BadRequest

_Field = descriptor_pb2.FieldDescriptorProto

# Each field is "number name type", with [] after the type for a list. A map is a list of entries.
_MESSAGES = {
    "Parameter": "1 flag bool, 2 integer int64, 3 text string, 4 real double, 5 unsigned uint64",
    "Entry": "1 key string, 2 value Parameter",
    "Contents": "1 bool bool[], 2 int32 int32[], 3 int64 int64[], 4 uint32 uint32[], "
    "5 uint64 uint64[], 6 float32 float[], 7 float64 double[], 8 object bytes[]",
    "Tensor": "1 name string, 2 datatype string, 3 shape int64[], 4 parameters Entry[], "
    "5 contents Contents",
    "Output": "1 name string, 2 parameters Entry[]",
    "InferRequest": "1 name string, 2 version string, 3 id string, 4 parameters Entry[], "
    "5 inputs Tensor[], 6 outputs Output[], 7 raw bytes[]",
    "InferResponse": "1 name string, 2 version string, 3 id string, 5 outputs Tensor[], "
    "6 raw bytes[]",
    # How the requests for a prediction, for metadata and for readiness all begin.
    "Model": "1 name string, 2 version string, 3 id string",
    "Flag": "1 value bool",
    "ServerMetadata": "1 name string, 2 version string, 3 extensions string[]",
    "ModelMetadata": "1 name string, 2 versions string[], 3 platform string, 4 inputs Tensor[], "
    "5 outputs Tensor[]",
    "IndexRequest": "2 ready bool",
    "IndexEntry": "1 name string, 2 version string, 3 state string",
    "Index": "1 models IndexEntry[]",
    # KServe has the model's name first. Triton and MLServer have a repository's there.
    "LoadRequest": "1 first string, 2 second string, 3 parameters bytes[]",
    "LoadResponse": "1 name string, 2 done bool",
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="inference", package="own", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.removesuffix("[]")) in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".own.{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
            if name == "Parameter":
                field.oneof_index = 0
        if name == "Parameter":
            message.oneof_decl.add(name="choice")
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


_CLASSES = _build()


def new(kind: str, /, **fields: Any) -> Any:
    return _CLASSES[f"own.{kind}"](**fields)


def packed(kind: str, /, **fields: Any) -> bytes:
    return bytes(new(kind, **fields).SerializeToString())


def parsed(kind: str, body: bytes) -> Any:
    try:
        return _CLASSES[f"own.{kind}"].FromString(body)
    except (DecodeError, UnicodeDecodeError):
        raise BadRequest(
            "the message is not of the Open Inference Protocol: check its type"
        ) from None
