//! Encodes frames as consecutive WebSocket messages in one buffer, so that many are written at once with no copy.

use crate::relay::Encoder;
use crate::wire::{self, Control, EncodedFrame, SenderRef, SessionHeader, Timestamp};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

/// The header length of a message of 126 to 65,535 bytes, which nearly all are.
const COMMON_HEADER_BYTES: usize = 4;

/// HAIP's JSON envelopes in text messages, each followed by a binary message if it announces audio.
pub(crate) struct WebSocketEncoder;

impl Encoder for WebSocketEncoder {
    fn encode_data(
        &self,
        output: &mut Vec<u8>,
        header: SessionHeader<'_>,
        frame: &EncodedFrame<'_>,
        sender: Option<SenderRef<'_>>,
        binary_audio: bool,
    ) -> usize {
        let mut audio = None;
        let length = write_message(output, Data::Text, |output| {
            audio = frame.write(output, header, binary_audio);
            if let Some(sender) = sender {
                sender.append_to_envelope(output);
            }
        });
        if let Some(audio) = audio {
            write_message(output, Data::Binary, |output| output.extend_from_slice(audio));
        }
        length
    }

    fn encode_control(
        &self,
        output: &mut Vec<u8>,
        header: SessionHeader<'_>,
        id_seed: u64,
        timestamp: Timestamp,
        control: &Control,
    ) {
        write_message(output, Data::Text, |output| wire::write_control(output, header, id_seed, timestamp, control));
    }
}

/// Returns the payload's length.
fn write_message(output: &mut Vec<u8>, opcode: Data, write_payload: impl FnOnce(&mut Vec<u8>)) -> usize {
    let header_range = output.len()..output.len() + COMMON_HEADER_BYTES;
    output.extend([0; COMMON_HEADER_BYTES]);
    write_payload(output);
    let length = output.len() - header_range.end;
    let (header, mut bytes) = (FrameHeader { opcode: OpCode::Data(opcode), ..FrameHeader::default() }, [0; 10]);
    header.format(length as u64, &mut bytes.as_mut_slice()).expect("an unmasked header has at most ten bytes");
    match &bytes[..header.len(length as u64)] {
        common if common.len() == COMMON_HEADER_BYTES => output[header_range].copy_from_slice(common),
        other => drop(output.splice(header_range, other.iter().copied())),
    }
    length
}
