//! The plugin through its traits, within one process. Unix sockets deliver at once, so no test
//! needs to wait.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use anyccl_plugin_api::abi::{self, Address, GREETING_BYTES, Greeting, Text};
use anyccl_plugin_api::{Host, Mapping, Net};
use anyccl_shm::{Connection, Shm};

#[test]
fn both_ends_see_the_same_zeroed_pages() {
    for bytes in [1, 4096, 4097, 64 << 20] {
        let (shm, mut connecting, mut accepting) = pair();
        assert_eq!(shm.map(&mut accepting, bytes), Ok(None));
        let near = shm.map(&mut connecting, bytes).unwrap().unwrap();
        let far = shm.map(&mut accepting, bytes).unwrap().unwrap();
        assert_ne!(near, far);
        assert_eq!((near.addr().get() | far.addr().get()) % 4096, 0);
        for offset in (0..bytes - 1).step_by(1 << 20).chain([bytes - 1]) {
            // SAFETY: the offset is within both mappings, and no other thread has them.
            unsafe {
                assert_eq!(far.add(offset).read_volatile(), 0);
                near.add(offset).write_volatile(1);
                assert_eq!(far.add(offset).read_volatile(), 1);
                far.add(offset).write_volatile(2);
                assert_eq!(near.add(offset).read_volatile(), 2);
            }
        }
    }
}

#[test]
fn connecting_ends_may_write_and_leave_before_they_are_accepted() {
    let shm = open();
    let (mut listener, address) = shm.listen(0, &Default::default()).unwrap();
    for number in 1..=50 {
        let mut connection = connect(&shm, &address, number);
        let memory = shm.map(&mut connection, 64).unwrap().unwrap();
        // SAFETY: the mapping is live and not empty.
        unsafe { memory.write(number) };
    }
    for number in 1..=50 {
        let (mut connection, received) = shm.accept(&mut listener).unwrap().unwrap();
        assert_eq!(received, greeting(number));
        let memory = shm.map(&mut connection, 64).unwrap().unwrap();
        // SAFETY: the mapping is live and not empty.
        assert_eq!(unsafe { memory.read() }, number);
    }
}

#[test]
fn sizes_must_agree() {
    let (shm, mut connecting, mut accepting) = pair();
    let status = |connection: &mut _, bytes| shm.map(connection, bytes).unwrap_err().status;
    assert_eq!(status(&mut connecting, 0), abi::STATUS_INVALID);
    let memory = shm.map(&mut connecting, 4096).unwrap();
    assert_eq!(status(&mut connecting, 8192), abi::STATUS_INVALID);
    assert_eq!(shm.map(&mut connecting, 4096), Ok(memory));
    let error = shm.map(&mut accepting, 8192).unwrap_err();
    assert_eq!(error.status, abi::STATUS_INVALID);
    assert!(
        error.message.contains("4096 bytes of memory where 8192"),
        "{error}"
    );
    assert_eq!(shm.map(&mut accepting, 4096), Err(error));
}

#[test]
fn an_end_that_leaves_before_mapping_is_a_lost_peer() {
    let (shm, _, mut accepting) = pair();
    let (_, mut connecting, _) = pair();
    let (_, closed) = shm.listen(0, &Default::default()).unwrap();
    let mut refused = shm
        .connect(0, &Default::default(), &closed, &greeting(0))
        .unwrap();
    let errors = [
        shm.map(&mut accepting, 64).unwrap_err(),
        shm.map(&mut connecting, 64).unwrap_err(),
        shm.established(&mut refused).unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.status), [abi::STATUS_PEER_LOST; 3]);
}

#[test]
fn an_impossible_size_names_the_limits_and_releases_the_other_end() {
    let (shm, mut connecting, mut accepting) = pair();
    let error = shm.map(&mut connecting, 1 << 62).unwrap_err();
    assert!(error.message.contains("ulimit"), "{error}");
    let error = shm.map(&mut accepting, 1 << 62).unwrap_err();
    assert_eq!(error.status, abi::STATUS_PEER_LOST);
}

#[test]
fn silent_and_junk_clients_do_not_hold_up_a_real_one() {
    let shm = open();
    let (mut listener, address) = shm.listen(0, &Default::default()).unwrap();
    let name = Text {
        bytes: address.bytes,
    }
    .to_string();
    let name = SocketAddr::from_abstract_name(name).unwrap();
    let _strays = [&b""[..], b"anycshm2", &[b'x'; 200]].map(|junk| {
        let mut stream = UnixStream::connect_addr(&name).unwrap();
        stream.write_all(junk).unwrap();
        stream
    });
    let _connecting = connect(&shm, &address, 3);
    assert_eq!(shm.accept(&mut listener).unwrap().unwrap().1, greeting(3));
    assert!(shm.accept(&mut listener).unwrap().is_none());
}

#[test]
fn another_key_is_not_let_in() {
    let shm = open();
    let credentials = abi::Credentials {
        key: [1; _],
        flags: 0,
    };
    let (mut listener, address) = shm.listen(0, &credentials).unwrap();
    let _stranger = connect(&shm, &address, 1);
    assert!(shm.accept(&mut listener).unwrap().is_none());
}

#[test]
fn a_foreign_address_is_refused() {
    let error = open().connect(
        0,
        &Default::default(),
        &Address { bytes: [0; _] },
        &greeting(0),
    );
    assert_eq!(error.unwrap_err().status, abi::STATUS_INVALID);
}

fn open() -> Shm {
    Shm::open(&Host::default()).unwrap()
}

fn greeting(number: u8) -> Greeting {
    Greeting {
        bytes: [number; GREETING_BYTES],
    }
}

fn connect(shm: &Shm, address: &Address, number: u8) -> Connection {
    let mut connection = shm
        .connect(0, &Default::default(), address, &greeting(number))
        .unwrap();
    assert_eq!(shm.established(&mut connection), Ok(true));
    connection
}

fn pair() -> (Shm, Connection, Connection) {
    let shm = open();
    let (mut listener, address) = shm.listen(0, &Default::default()).unwrap();
    let connecting = connect(&shm, &address, 0);
    let (accepting, _) = shm.accept(&mut listener).unwrap().unwrap();
    (shm, connecting, accepting)
}
